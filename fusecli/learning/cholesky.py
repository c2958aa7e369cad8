"""Cholesky's factorisation A = L Lᵀ in blocks. NumPy's own has no solver to go with it, and always uses float64."""

import numpy as np

from fusecli.base.slicing import cut


class Cholesky:
    def __init__(self, matrix: np.ndarray, diagonal: np.ndarray) -> None:
        """Of `matrix` with `diagonal` added. Raises LinAlgError if rounding leaves that without a factor."""
        size = len(matrix)
        self._blocks = cut(size, 64 if size <= 1024 else 160)
        self._lower, self._inverses = np.empty_like(matrix), []
        for block in self._blocks:
            left, length = self._lower[block.start :, : block.start], block.stop - block.start
            panel = matrix[block.start :, block] - left @ left[:length].T
            inverse = np.linalg.inv(np.linalg.cholesky(panel[:length] + np.diag(diagonal[block]))).astype(matrix.dtype)
            self._lower[block.stop :, block] = panel[length:] @ inverse.T
            self._inverses.append(inverse)

    def forward(self, columns: np.ndarray, first_nonzero: int = 0) -> np.ndarray:
        """L⁻¹ columns."""
        result = np.zeros(columns.shape, self._lower.dtype)
        for block, inverse in zip(self._blocks, self._inverses, strict=True):
            if block.stop > first_nonzero:
                known = slice(min(first_nonzero, block.start), block.start)
                result[block] = inverse @ (columns[block] - self._lower[block, known] @ result[known])
        return result

    def backward(self, columns: np.ndarray) -> np.ndarray:
        """L⁻ᵀ columns."""
        result = np.empty(columns.shape, self._lower.dtype)
        for block, inverse in zip(self._blocks[::-1], self._inverses[::-1], strict=True):
            result[block] = inverse.T @ (columns[block] - self._lower[block.stop :, block].T @ result[block.stop :])
        return result

    def solve(self, columns: np.ndarray) -> np.ndarray:
        return self.backward(self.forward(columns))
