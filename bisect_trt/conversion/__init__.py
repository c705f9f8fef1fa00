"""Which nodes of a model in FP16 or BF16 must stay in FP32. Only the reference runs here.

1. `guards` finds those that the graph shows to be at risk, whatever the samples hold.
2. `margin` adds those whose values come near the type's limit, and `scores` those that are too
   large for a Softmax. Together they give what is `kept`.
3. `activations` adds those that the engine runs faster in FP32.
4. If the user has a limit on the error, a `study` simulates conversions, and `choice` finds the
   cheapest that meets it, with the ranking that `quantisation` uses.
"""
