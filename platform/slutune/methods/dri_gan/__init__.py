"""DRI-GAN (Kumar and Georges): a semi-supervised GAN on fused embeddings of frozen encoders."""
