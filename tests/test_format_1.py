"""Files of format version 1 stay readable. Those in data/ are never made again; a later format adds its own.

They came from INPUT, saved as in.safetensors, and

    fusecli fuse in.safetensors --features b,a --query a --hidden-dim 4 --heads 2 --no-residual --seed 1 \
        --attention --save-weights format-1.weights.safetensors -o format-1.fused.safetensors
"""

import shutil
from pathlib import Path

import numpy as np
from conftest import call
from reference import aggregate, assert_close, fuse, load, recorded, save

RESULT, WEIGHTS = (Path(__file__).parent / f"data/format-1.{kind}.safetensors" for kind in ("fused", "weights"))
INPUT = {
    "a": np.sin(np.arange(18, dtype="f4")).reshape(2, 3, 3),
    "b": np.cos(np.arange(12, dtype="f4")).reshape(2, 2, 3),
    "a_lengths": np.array([2, 3]),
}
REAL = np.arange(3) < INPUT["a_lengths"][:, None]


def test_weights_keep_their_settings_and_digest():
    call("fuse", save("in.safetensors", INPUT), "--weights", WEIGHTS, "-o", "out.safetensors")
    wanted = fuse([INPUT["b"], INPUT["a"]], load(WEIGHTS), 2, 1, [None, REAL], residual=False)[0]
    assert_close(load("out.safetensors")["fused"], wanted)
    assert_close(load(RESULT)["fused"], wanted)
    assert recorded()["weights"] == recorded(RESULT)["weights"]


def test_a_seed_keeps_giving_the_same_weights():
    call("fuse", save("in", INPUT), "--hidden-dim", 4, "--heads", 2, "--seed", 1, "--save-weights", "w")
    np.testing.assert_equal(load("w"), load(WEIGHTS))


def test_a_result_offers_its_tensor_and_mask_to_the_next_command():
    call("aggregate", RESULT, "--mode", "average", "-o", "out.safetensors")
    assert_close(load("out.safetensors")["aggregated"], aggregate([load(RESULT)["fused"]], "average", [REAL]))


def test_a_result_is_replaced_by_one_from_the_same_source():
    shutil.copyfile(RESULT, "in.aggregated.safetensors")
    call("aggregate", save("in.safetensors", INPUT))
    assert recorded("in.aggregated.safetensors")["operation"] == "aggregate"
