"""Data association: from per-frame detections to candidate lines, each with the evidence for it.

``pipeline.build_evidence`` calls the stages in order. The engines, alignment and change detection read its result.
"""
