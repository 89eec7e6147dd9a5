"""CRoCoDiL (Uziel et al., 2026): unmasking that a continuous latent guides.

The paper is https://arxiv.org/abs/2603.20210.
"""
