from xnnconfigs.configs import spectra
from xnnconfigs.testing import tests_for

test_cases = tests_for(spectra.stft)
