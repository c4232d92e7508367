"""What works on a machine that has torch, but not PyWavelets or neuraloperator."""

import subprocess
import sys

import pytest
import pywt

import fredholm as fh

WITHOUT_THEM = """
import sys
sys.modules.update(pywt=None, neuralop=None, matplotlib=None)
import torch, fredholm as fh, fredholm.bench.run
print(fh.analyze(torch.ones(1, 1, 8), fh.bases.Fourier(4)).shape)
fh.analyze(torch.ones(1, 1, 8), fh.bases.Wavelet(4))
"""


@pytest.mark.slow
def test_only_wavelets_need_pywavelets_and_they_say_so():
    result = subprocess.run([sys.executable, "-c", WITHOUT_THEM], capture_output=True, text=True)
    assert "torch.Size([1, 1, 5])" in result.stdout
    assert "pip install PyWavelets" in result.stderr.splitlines()[-1]


def test_the_names_of_wavelets_are_those_of_pywavelets():
    families = ("haar", "db", "sym", "coif")
    names = {name for family in families for name in pywt.wavelist(family)}
    assert set(fh.bases.wavelet._NAMES) == names
