"""MoE-SLU (Cheng et al.): contrastive pre-training, then a mixture over five views of a text."""
