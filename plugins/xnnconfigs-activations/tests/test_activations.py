import xnnconfigs_activations

import xnnconfigs
from xnnconfigs.testing import tests_for

test_cases = tests_for(xnnconfigs_activations)


def test_is_found_by_its_entry_point():
    found = {plugin.name: plugin for plugin in xnnconfigs.Registry(autoload=True).plugins}
    assert found["activations"].distribution == "xnnconfigs-activations"
    assert len(found["activations"].configs) == len(xnnconfigs_activations.xnnconfigs_configs())
