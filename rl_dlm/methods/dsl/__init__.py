"""DSL (Yu et al., 2026): denoising soft embeddings, and correcting text.

The paper is https://arxiv.org/abs/2606.01024.
"""
