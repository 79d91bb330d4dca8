"""The `linear` method: word and character TF-IDF features with a linear SVM."""
