import xnnconfigs_vision

import xnnconfigs
from xnnconfigs.testing import tests_for

test_cases = tests_for(xnnconfigs_vision)


def test_is_found_by_its_entry_point():
    found = {plugin.name: plugin for plugin in xnnconfigs.Registry(autoload=True).plugins}
    assert found["vision"].distribution == "xnnconfigs-vision"
    assert len(found["vision"].configs) == len(xnnconfigs_vision.xnnconfigs_configs())
