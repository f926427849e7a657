"""The Argoverse 2 sensor and motion forecasting datasets."""
