"""The only reader of torch's ShapeEnv: facts with their enforcement, queries and conversion.

Only this package and the `tracing` patches access a ShapeEnv's tables; others use `tables.py`.

    facts                      reads a range, a guard or an assert, with its enforcement
    fact_store, lazy_context   sort the facts into one engine context for each `QueryPurpose`
    adapter, observable_dict   follow a live ShapeEnv
    queries, cross_check       decide a predicate for a purpose, and test the answer
    cached_expr, sym_nodes, operations, proxies
                               SymInt arithmetic on engine expressions
    snapshot, size_bounds      read a finished trace, for the exporter, reports and memory plans
    tracing_mode               says where guards may be dropped
    caches                     caches that last until the next replacement or the next fact

These rules follow from using a fact only where it is enforced:

- When torch replaces a symbol that an assert names, the assert is stated again, because Inductor
  would not emit it.
- Export has Dynamo trace the branches of a `cond` and the body of a `while_loop`. That trace takes
  sizes from 1, and its guards become the program's.
- When a graph is traced again, asserts come back into force in the order of their symbols. An
  assert on a value runs as soon as the value exists, so it may resolve a slice that the first trace
  left open.
"""
