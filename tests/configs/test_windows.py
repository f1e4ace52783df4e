from xnnconfigs.configs import windows
from xnnconfigs.testing import tests_for

test_cases = tests_for(
    windows.unfold, windows.image_patches, windows.strided_views, windows.restrided
)
