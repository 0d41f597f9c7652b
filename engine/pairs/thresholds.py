"""Every threshold of the comparison of two graphs, with its reason."""

# Matching.

# Tensors with other names are taken for the same only if they agree this well, and hold enough to rule out chance.
LIKENESS_DB, LOSSY_LIKENESS_DB, TELLING_SIZE = 40.0, 10.0, 4
# Behind a fault nothing agrees, and measuring a tolerance for each tensor there would take a run of the whole tail.
# So this many nodes behind the last match, only a tensor that is all but equal is judged.
FAR, PLAINLY_SAME_DB = 32, 80.0
# Behind a tensor that failed, a large one is judged only if it fits this much better, as after a scale is undone.
RECOVERY_DB = 3.0
# Past these limits the search for faults stops, and a difference is reported at the output that it reaches.
MAX_PINS, MAX_TRIALS = 40, 2000
MAX_DEPTH = 24  # Nodes from the last agreeing tensors, on either side.
TRIAL_NODES = 16
LONG_REGION = 256  # Nodes. No fusion makes one so long.
# A pin is needed if the tensors that close its region agree at least four times as well with it.
GAIN_DB = 12.0
# Behind a pin, the scores before a Softmax are the same but for deliberate loss if they agree this well. One rounding
# to float16 leaves 66 dB, and one to 8 bits about 40.
SAME_HALF_SCORES_DB, SAME_QUANTISED_SCORES_DB = 50.0, 25.0

# Rounding.

# The pushed runs move each rounding by its whole bound, but a few draws can fall short of the worst case.
MARGIN = 2
QUICK_RUNS = 2
LARGE = 1 << 14  # From this many elements on, a pushed run is worth sparing.
# Two tensors that agree this well are evidence by themselves, however wide their tolerance is.
CONCLUSIVE_DB = 40.0
# So is a difference of this many roundings of the region's largest input: the result has then cancelled to nothing.
CANCELLED_UNITS = 16

# Quantisation. Errors are in steps of the model's own scales.

# Rounding to the nearest step errs by up to half a step, evenly.
ROUNDING_POWER = 1 / 12
ROUNDING_Q90 = 0.45
# GPTQ moves weights by more than that, to cancel error on data like its own. On other data that is all noise.
NOISE_MARGIN = 3.0
# Once the dequantised weights stand in the original, no more is left than a correction of the bias for that noise.
RESIDUE_MARGIN = 1.5
# What is left follows the product, as a wrong scale does, if this share of its power lies along that.
FOLLOWING_SHARE = 0.99
# The power of one channel's noise can have a single degree of freedom. Once in 10^8 is it 32 times its mean.
CHANNEL_POWER = 32
# Weights are those of the original if nine in ten lie within this many steps.
RELATED_STEPS = 2.0
# No rounding moves a weight beyond the first. The more a quantiser moves most weights, the more it moves a few.
OUTLIER_STEPS, OUTLIER_GROWTH = 1.5, 40
# A weight is clipped if it lies beyond the last code. In a block of 16, both ends may be.
CLIPPED_SHARE = 0.25

# What the inputs do not reach.

# From here on a constant stands for infinity. onnxruntime's converter to float16 clamps at this value.
HUGE = 1e4
MAX_FORCED_RUNS = 16
# Enough for a loop's state to come round, and too few for chaos to grow.
FIRST_ITERATIONS = 3

# Outputs.

# Under this, the noise has half the signal's power or more.
NOTHING_KEPT_DB = 3.0
# A few values can all lie near zero by chance, so their signal says nothing of the model.
FEW_VALUES = 8
# An original whose own rounding spoils an output this far is chaotic there.
CHAOTIC_DB = 20.0
# Above this, outputs need no explanation beyond their regions'. Below it, they may be this much worse than measured.
CLOSE_DB, UNEXPLAINED_DB = 60.0, 20.0
# Below this it matters where the loss arises, which takes a run of the original for each lossy region.
WORTH_RANKING_DB = 45.0
# Calibration clips outliers. To clip this share of many values, and so spoil an output this far, is a wrong range.
SATURATED_SHARE, MANY_VALUES, SPOILT_DB = 0.25, 64, 20.0
