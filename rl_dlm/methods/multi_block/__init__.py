"""Multi-block diffusion (Jin et al., 2026): MultiBD decoding and MultiTF training.

The paper is https://arxiv.org/abs/2606.29215.
"""
