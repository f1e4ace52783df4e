"""torchvision's ops that sample an image between its pixels.

They are matched by name, since importing torchvision would slow down every lowering.
"""

import xnnconfigs
from xnnconfigs import Config
from xnnconfigs_detection.deformable import deform_conv2d
from xnnconfigs_detection.regions import roi_align


@xnnconfigs.hookimpl
def xnnconfigs_configs() -> list[Config]:
    return [roi_align, deform_conv2d]
