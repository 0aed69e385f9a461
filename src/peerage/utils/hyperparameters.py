"""Defaults that the library shares with the command line, which parses its flags without PyTorch."""

MUON_LR_RATIO = 3.0
