"""The numbers that decide a verdict, each with its reason. Limits on effort are not here."""

# Rounding or fault
# Healthy engines lie at 0.4 to 1.8 times the envelope, and real faults at several hundred.
ENVELOPE_FACTOR = 10.0
# An error that is only just over the threshold may be rounding that the envelope underrates.
CLEAR_EXCESS = 2.0
# Under this many times the threshold, the envelope is measured again with more rounded runs.
CLOSE_CALL = 3.0
# The noise of one element or part is known far less well than that of a whole tensor.
CLOSE_CALL_IN_PLACES = 30.0
# Over this many times the threshold in bulk, more rounded runs could not clear a large tensor.
BEYOND_DOUBT = 100.0
# Rounded runs for a first envelope and for a close call. Large tensors average over more elements.
ROUNDED_RUNS, ROUNDED_RUNS_IF_LARGE = (6, 24), (2, 8)
# Of a million normal errors, the worst is about five times the typical one.
WORST_OVER_BULK = 5.0
# An envelope from another input clears a tensor only with room for it to be 2.5 times too wide.
BORROWED_EXCESS = 0.4
# What a decision reads is pushed by this many times its noise, which no healthy engine exceeds.
PUSH_DISTANCE = 6.0
# Pushed runs turn every close decision at once, so they need little margin on top.
PUSHED_MARGIN = 1.5
# Where ties move an element more than rounding does, this covers the two together.
TIE_MARGIN = 3.0
# An integer may be off by this many times the most that any perturbed run moves one,
INTEGER_MARGIN = 3.0
# if that is under this share of the tensor's range, as with whole pixels and unlike labels.
FEW_STEPS = 0.05
# Exporters fill masked elements with -1e4 or less, which would drown every real error.
MASK_MAGNITUDE = 1e4
# A smaller fill, added to the values or not, is nearly one number, and far above all the others.
FILL_SPREAD, FILL_GAP = 0.2, 4.0
# Values that lie this many times further from zero than from each other are mostly an offset.
OFFSET_DOMINATES = 8.0
# In a sum this many times its size, a term that is 30% off moves the result by under 1%.
DROWNED = 32.0
# Two runs underrate a part's noise fiftyfold once in 2,500 times, and eight runs never do.
SMALL_PART_MARGIN = 5.0
# A reach is stated for this share of a tensor's parts. The rest are mostly close to zero.
MOST_PARTS = 0.9
# After a TopK, the engine's rows are paired with the reference's. A pair this many times further
# apart than the median pair is two different rows, and not one row with rounding.
STRANGER_DISTANCE = 10.0
# If no perturbed run replaces half of the rows, a healthy engine keeps at least this share.
STAYING_ROWS = 1 / 3
# No FP32 result is trusted further: reordered sums and folded normalisations lose the other bits.
MOST_TRUSTED_BITS = 14
# TensorRT adds up an FP16 product in FP16, which errs by 0.36% over 4,608 terms. That grows
# with their root, so one bit is lost each time that this many are multiplied by four.
HALF_SUM_TERMS = 48
# In a simulation, such a sum errs by one rounding times the root of its terms over the first of
# these. Longer sums than the second are split. That gives TensorRT-RTX's 6e-4 to 1.7e-3.
HALF_SUM_STEP, HALF_SUM_SPLIT = 32, 2048

# Faults that the outputs hide
# The model is checked stretch by stretch unless its outputs would show a fault of this size.
WANTED_REACH = 0.01
# A stretch holds about one matrix product, whose noise is known closely.
STRETCH_FACTOR = 5.0
# Of the marks in one build, for the stretches and for placing a race. These can decide a finding,
# so they do not hang on the memory at hand.
STRETCH_BYTES, RACE_BYTES = 1 << 29, 1 << 30
# Once a stretch is known to be wrong, the outputs are held to this: in bulk, and in places.
STRICT_FACTORS = (2.0, 4.0)

# How large an error is to a user
# Worth a warning even where rounding explains it: close rankings begin to change about here.
NOTABLE_ERROR = 0.03
# An output that rounding moves this far is of no use, so the cause is looked for.
RUINOUS_ERROR = 0.1
# An error this large is no agreement, even where rounding could explain it.
BLIND_ERROR = 0.2

# The same symptom
# Marks change the rounding around a fault, but not most of its error.
SAME_WITHIN = 0.3
# An engine's error for a cut lacks some words of that for the model, such as a neighbour's type.
SHARED_WORDS = 0.8
# Under this many times the threshold, inherited rounding hides where a fault begins.
FAINT_EXCESS = 4.0

# The proof
# A cure has moved an output if it lies this many thresholds from the user's wrong values.
SLIGHT_OFFSET = 2.0
# A cause must account for a third of an error, or leave only a third, since faults can add up.
TELLING_FACTOR = 3.0
# Wrong values are part of a larger error if they leave at most this share of it. Values that have
# nothing to do with it only add to it.
PART_OF_AN_ERROR = 0.9
# A build that is merely slow needs many nodes to be slow. A hang needs few.
MOST_HANGING_NODES = 8

# A caller's mistake
# It must leave this many times less error than the right call does, or noise could be what fits.
MISTAKE_FACTOR = 5.0
# Some hundred mistakes are tried, so one in thousands of runs would match so many digits by chance.
MISTAKE_DIGITS = 6.0

# Number formats
# A tensor stays in FP16 only if it could grow this many times and still fit. On six trained
# models, 200 unseen inputs took a tensor to at most six times its peak on five samples.
RANGE_MARGIN = 16.0
# Scores that a 16-bit type holds only in steps of this size move a Softmax's weights by over 10%.
COARSE_SCORES = 0.25
# Ordinary nodes magnify noise by less than ten. A difference of near equals does far more.
SUDDEN_GAIN = 20.0
# Calibration clips a little on purpose, so only values this far beyond the range count.
CLIPPED_FROM = 1.25
# A kernel that overflows inside also adds up in 16 bits, which can err by a few times what is
# allowed. That counts as right where one halving of its input ends a far larger error.
LONG_SUM, SUDDEN_FALL = 5.0, 30.0

# Quantisation
# A failure that one input in six meets escapes this many held-out samples one time in twenty.
FEW_HELD_OUT = 16

# Faults that come and go
# A passing experiment is repeated until a fault at the measured rate would have shown this surely.
CONFIDENCE = 0.999
# Shows a fault of one run in five with 97% confidence.
RUNS_TO_AGREE = 16
# A race can need the GPU to be busy, and then a second of runs back to back shows it many times.
REPEAT_SECONDS = 1.0
# Sums in a changing order move a run by under twice the noise, which is a fifth of the threshold.
STRAYING_SHARE = 0.3
# FP32 sums in a changing order differ by a few of their last bits, which is well under this.
REORDERED_SUMS = 1e-5
# Stale memory can change the first run or two of a burst. A race strays in at least this share.
LEAST_STRAYING = 0.01
# A fix runs for this many times as long, alone and again beside other work. A change can make a
# race rarer without curing it.
PATIENCE_WITH_A_RACE, PATIENCE_WITH_NO_RACE = 3.0, 0.2
# These give a rate to within about 15 and 25 points.
RUNS_FOR_A_RATE, BUILDS_FOR_A_RATE = 48, 16
# Beyond these, a search would take hours, and a rarer fault may pass for cured.
MOST_REPEATS = {"run": 400, "build": 40}
# A builder that picks kernels by timing may be wrong in some builds only. A cut is cheaper.
REBUILDS_OF_A_MODEL, REBUILDS_OF_A_CUT = 3, 4

# A framework's value is a tensor's own if, in its place, it brings a later tensor this many times
# nearer to the framework. Another value of that shape leaves the error about as it was.
SPLICE_GAIN = 10.0
