"""Importing the libraries that serve as oracles."""

import warnings
from unittest import mock

import pytest
import torch


def megatron_indexed_dataset():
    """megatron-core's module for .bin and .idx files. Its package names `torch.jit.script`, which torch 2.16 lacks."""
    with warnings.catch_warnings(action="ignore"), mock.patch.object(torch.jit, "script", lambda it: it, create=True):
        return pytest.importorskip("megatron.core.datasets.indexed_dataset")
