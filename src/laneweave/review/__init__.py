"""Work on a finished map: the checks of ``validate``, and the per-frame labels of ``label``."""
