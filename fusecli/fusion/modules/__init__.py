"""The fusions as torch modules, with the arguments and state dict names of VersatIL's."""
