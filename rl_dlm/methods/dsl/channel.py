"""DSL's Gaussian channel, z = g e + sqrt(g) noise, and the SNRs g of training and sampling."""

import numpy as np

NEAR_BINARY_SHARE = 0.1
LOG_SNR_MEAN, LOG_SNR_DEVIATION, MAX_TRAINING_SNR = 1.69, 0.9, 40.0
TEXT_SNRS = 2, 74  # from where the commonest tokens are decided to where a short grid ends
ANCESTRAL_SNRS = 2, 50


def training_snrs(length: int, rng: np.random.Generator, per_text: bool = False) -> np.ndarray:
    """Draws [length] SNRs for LLaDA's vocabulary. Now and then each token is nearly masked or clean.

    Otherwise each token's is log-normal, or the text has one that is log-uniform.
    """
    if rng.random() >= NEAR_BINARY_SHARE:
        if per_text:
            return np.full(length, np.exp(rng.uniform(*np.log(TEXT_SNRS))))
        return np.minimum(rng.lognormal(LOG_SNR_MEAN, LOG_SNR_DEVIATION, length), MAX_TRAINING_SNR)
    clean = rng.permutation(length) < rng.integers(length)
    return np.where(clean, rng.uniform(80, 100, length), rng.uniform(0, 1, length))


def noised(codes: np.ndarray, snrs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sends [length, code] codes through the channel at [length] SNRs, and returns z."""
    snrs = snrs[:, None].astype(np.float32)
    return snrs * codes + np.sqrt(snrs) * rng.standard_normal(codes.shape, np.float32)


def snr_grid(steps: int) -> np.ndarray:
    """Returns [steps + 1] SNRs for LLaDA's vocabulary, in three geometric runs. Most lie where tokens are decided."""
    early, middle = max(1, steps // 20), max(1, steps * 9 // 10)
    pieces = ((0.01, 7, early), (7, 74, middle), (74, 100, steps - early - middle))
    return np.concatenate([[0.01], *(np.geomspace(low, high, count + 1)[1:] for low, high, count in pieces)])


def ancestral_grid(steps: int) -> np.ndarray:
    """Returns [steps + 1] SNRs in one geometric run. It starts low, since a step draws its tokens independently."""
    return np.append(0, np.geomspace(*ANCESTRAL_SNRS, steps))
