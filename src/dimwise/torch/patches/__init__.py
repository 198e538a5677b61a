"""What the plug-in replaces in torch, one file a patch. Each package lists its `PATCHES`.

To add a patch, write a module with a function `register_patches(patches)` (see `PatchSet`), name it
in its package's `PATCHES`, and run `python -m dimwise.torch.fit --record`. First read the callers
of the function that it replaces, and keep each side effect that they rely on.

`install/` is the only way to replace a part of torch. Patches apply in the order of their `PATCHES`
lists, and `registry.WRAPPER_ORDER` states that order for each function with several wrappers. The
exporter uses `scopes.patch_in_scope`, whose replacements last for one block and act only in the
context that entered it. Their targets, and the other private APIs that the package calls, are
declared in `registry.PRIVATE_APIS`, and so are fingerprinted too. A patch of a function that runs
before a trace creates its `ShapeEnv` needs one of `triggers.ENTRY_POINTS` at or above it.

Two costs of dynamic shapes have no patch: C++ calls back into Python for each size of each fake
tensor, and Dynamo makes an input and a guard for each float attribute.
"""
