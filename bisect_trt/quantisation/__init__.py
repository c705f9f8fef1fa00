"""What quantisation costs a model, which quantisers cost it, and how to get it back.

Only the reference runs here, so none of it needs a GPU.

1. `quantisers` finds the Q/DQ pairs, and `twins` what the float model has in their place.
2. `variants` writes the model with some quantisers removed or on another `grid`. A `study` runs
   those variants, and measures their `loss` against the float model.
3. `ranking` orders quantisers by their effect on the outputs, by halves, and finds the fewest
   whose removal meets the limit. `blame` adds each one's cause, from the `values` that it reads.
4. `repair` tries better `scales`, then scales per channel, then float. For an engine that
   refuses zero points, it starts from the `symmetric` model.

`calibration` turns a float model and an implicit INT8 cache into a model that all this applies to.
"""
