"""MapMergeLLM (arXiv 2610.02513): a language model reads local maps as tokens and generates the merged map.

``engine`` runs the pipeline: ``tiles``, ``serialization``, ``decoding``, ``stitching``, ``ensemble``, ``attribution``.
The model is a ``small_model`` trained from scratch, or a ``pretrained`` one with LoRA adapters.
"""
