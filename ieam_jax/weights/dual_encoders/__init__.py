"""CLIP and SigLIP checkpoints, in the layouts of `transformers` and open_clip."""
