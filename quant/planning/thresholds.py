"""The numbers that steer the planner's decisions, each with its reason.

Noise is a power relative to the signal's, so 0.001 is an SNR of 30 dB. Time is the cost model's estimate.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    # Activations that no scale can cover, and that therefore stay in float.
    largest_activation: float = 1e15  # its square, which statistics need, is near the end of float32
    mask_value: float = -5e3  # exporters write a mask's "minus infinity" as -1e4 or lower
    mask_ratio: float = 256  # a minimum this many times the maximum leaves real values under one step

    # Ranges. Rounding errors average out downstream; clipping errors all point one way, so they weigh more.
    clipping_penalty: float = 8.0
    final_clipping_penalty: float = 1e4  # after the last layer, a clipped peak is a wrong score or box
    fp8_headroom: float = 2  # above the calibrated peak; it takes one of E4M3's 15 octaves

    # The noise model of equalization.
    modelled_outputs: int = 1024  # a sample of a wider layer's outputs predicts its noise as well
    clipped_per_peak: int = 4  # a held-out peak beyond the range has about this many clipped neighbours
    tail: float = 0.2  # how far unseen values pass a channel's extreme, as a share of that extreme
    fitted_weight_share: float = 0.4  # of the weights' rounding noise, what error feedback leaves
    fewest_firings: int = 32  # a channel that was nonzero less often has no reliable range to stretch
    exponents: tuple[float, ...] = (0.0, 0.25, 0.5, 0.75, 1.0)  # a coarse search; each try models the noise
    mild_exponents: tuple[float, ...] = (0.0, 0.25)  # of the ranges, where a few tokens set them
    rare_peak: float = 16  # deviations; a bell-shaped channel's extreme is at 4 to 6
    largest_exponent_sum: float = 1.25  # gains much past full equalization move the imbalance elsewhere
    kept_noise: float = 0.95  # a predicted saving under 5% is within the model's own error

    # An extra Mul must save this much noise: (at least, for each doubling of the model's time).
    local_prices: tuple[float, float] = (3e-4, 0.25)  # beside float ops, relative to the next layer's signal
    measured_prices: tuple[float, float] = (0.005, 6.0)  # between integer kernels, of the output noise
    gate_price: float = 5e-5  # for each SiLU that is split to fill a symmetric range; relative as the first
    loudest: float = 0.05  # caps total noise (13 dB), or each fix's share of it would look negligible
    ruinous: float = 0.003  # 25 dB: below `shortest_model`, halving such noise always justifies a Mul
    alike_channels: float = 4  # an output whose channel ranges are within this ratio is not worth a Mul
    worth_a_copy: float = 0.02  # 17 dB: least noise that justifies a rescaled copy of a shared weight

    # Sensitivity.
    probe_macs: float = 1.5e11  # all probes together: a few seconds on one core
    most_probe_samples: int = 4  # each sample has thousands of values, so the ranking settles early
    # Probes in each round, for a model with more layers than the first has: neighbours then share a probe.
    probe_pools: tuple[int, ...] = (128, 48, 48, 48)
    quiet: float = 1e-5  # 50 dB: output noise below this changes no task's score

    # The most output noise, before weights are fitted, that is borne where float layers are a last resort.
    bearable: float = 0.01  # 20 dB, from the tensors that no equalized gate has improved already
    collapse: float = 0.5  # 3 dB, from all: the model is then likely to end under the 10 dB floor

    # A layer stays in float if that takes more off ln(output noise) than the price that these make.
    least_gain: float = 0.02  # about 0.1 dB, below which the probes cannot tell two plans apart
    gain_for_time: float = 0.32  # for all the time that `float_time` allows
    gain_for_macs: float = 2  # a layer is sensitive if its share of the noise is twice its share of the work
    candidate_groups: int = 10  # the noisiest ones tried in each round; each costs a placement

    # The choice among static, dynamic and weight-only kernels.
    least_mixing_gain: float = 0.1  # 0.4 dB net of its price; less is within the error of the local estimates
    time_for_generating: float = 4  # it pays this much more time for a decibel: a wrong token is fed back
    per_token_gain: float = 6  # a scale for each token or block leaves this much less noise than a static one
    loudest_tokens: float = 0.97  # a quantile of the error; above it, an attention sink has moved harmlessly
    widest_drift: float = 8  # times the median row's; past it, the two streams have parted
    node_time: float = 1000  # nanoseconds that the runtime spends on a node, however small
    block_overhead: float = 10  # a block's scale takes as long to read and apply as this many weights
    smallest_vocabulary: int = 1024  # outputs; a narrower last layer is cheap enough to leave in float
    common_mode: float = 4  # a channel whose weights' mean is this many deviations only shifts the logits

    # LSTM, GRU, RNN and Attention.
    smallest_integer_state: int = 64  # hidden units; with fewer, quantizing h takes what the product saves
    composite_samples: int = 16  # enough to see whether an input's features differ by orders of magnitude

    # A model that carries state and is quicker than `shortest_model`.
    streaming_noise: float = 1e-4  # 40 dB in one call: kept for 30 calls, it adds up to `ruinous`
    streaming_probes: int = 32  # samples; such a model may have a single output, which often saturates

    # Layers that are faster in float.
    shortest_model: float = 1e6  # nanoseconds; a quicker model's time is overhead, which costs leave out
    call_time: float = 1e4  # nanoseconds to call the runtime at all; a model that takes less stays integer
    least_total_saving: float = 0.03  # of the all-integer time; less is not worth a float layer
    estimated_lead: float = 0.15  # over all-float; just past the cost model's error on unseen networks
    measured_lead: float = 0.03  # the same for a timing
    integer_factors: tuple[float, ...] = (
        0.7,
        0.85,
        1.0,
        1.2,
        1.5,
    )  # on the integer costs: a cut each, to time
    trial_seconds: float = 1.0  # for each file that is timed

    # Storage.
    negligible_weights: float = 0.002  # a float layer with a smaller share of all weights keeps them in FP32
    fragile_weights: float = 0.001  # 30 dB: ten times the noise that 8-bit weights usually add to a layer
    smallest_table: int = 2048  # elements; below this, the extra nodes take more bytes than int8 saves
    drowned_in_a_table: float = (
        0.15  # share of entries rounded to zero; a trained embedding has a few percent
    )
    drowned_in_a_column: float = (
        0.5  # past this, the column is a feature of a smaller unit than its neighbours
    )
    share_for_4_bits: float = 0.02  # of all weights; a smaller table, as of positions, saves too little
    half_headroom: float = 2  # later inputs may reach this much further than calibration did
    heavy_weights: int = 2048  # constant values, from which storing them in FP16 is worth two Casts

    # Weight fitting.
    sweep_macs: float = 2e11  # samples are carried through the model until they cost this much
    sweep_samples: tuple[int, int] = (32, 64)  # fewer overfit the photos or texts; more gain nothing
    rows_per_column: int = 4  # least squares needs several input patches for each unknown
    fewest_rows: int = 6144  # a shallow layer's patches are cheap, and more of them steady its bias
    candidate_rows: int = 6  # for each that is kept, where novel rows are preferred
    most_elements: int = 12 << 20  # of patches in memory: 48 MB for each of the two streams
    widest: int = 1536  # columns whose correlations are used together, at a cost that is cubic in them
    widest_for_4_bits: int = 4096  # coarser weights have more to gain from those correlations
    least_damping: float = 0.01  # GPTQ's usual share, added to the covariance's diagonal
    damping: float = 0.1  # more for each column per row, since few rows give unreliable correlations
    judged_outputs: int = 512  # enough of a wide layer's outputs to choose between two roundings
    largest_slope_error: float = 0.25  # a layer that is further from unit gain is noise, not shrunk signal
    shrinks: tuple[float, ...] = (
        1.0,
        0.95,
        0.9,
        0.85,
    )  # of a 4-bit block's range; the best one is searched for
    finest_step: float = 0.06  # of the peak weight: the least scale that is tried at 2 to 4 bits
    tried_scales: int = 16  # between that and the scale that clips nothing
    flat_area_gain: float = 10  # how much more than noise later layers pass of an error that neighbours share
    flat_area_share: float = 5e-4  # of the output noise, from which a bias is worth 21 short trial runs
    slope_rows: int = 1536  # enough rows to estimate one number for each group
    body_calls: int = 256  # of an If, Loop or Scan body, kept in memory to calibrate it on

    # The search for a limit. It aims past the limit, because the report is measured on other samples.
    spare_db: float = 0.5
    share_of_drop: float = 0.75
    ranking_samples: int = 4  # as for the probes above
    ranking_passes: int = 150  # the ranking's budget, in runs of the float model: about a few trials' worth
    most_put_back: int = 8  # raised layers that are tried in their old precision again, at one trial each
    as_close_db: float = 0.25  # of trials this near the best one, the one that raises least is taken


THRESHOLDS = Thresholds()
