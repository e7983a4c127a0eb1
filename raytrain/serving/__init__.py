"""Trained models at work: loading, predicting and exporting. It knows no Ray and no run folder."""
