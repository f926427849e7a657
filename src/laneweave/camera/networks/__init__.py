"""The BEV encoder, cross-vehicle fusion, the helper selector, and the layers that they share."""
