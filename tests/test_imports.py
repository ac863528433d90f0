import graphlib

import grimp


def test_no_modules_import_each_other_even_for_type_checking():
    graph = grimp.build_graph("zswarm", cache_dir=None)
    # A package's __init__ may hand out its own modules' names.
    imports = {
        module: {
            imported
            for imported in graph.find_modules_directly_imported_by(module)
            if not imported.startswith(f"{module}.")
        }
        for module in graph.modules
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())  # a CycleError names the cycle
    assert order.index("zswarm.swarm") < order.index("zswarm.averager")
