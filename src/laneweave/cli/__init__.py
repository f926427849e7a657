"""Arguments, progress and messages. Commands import their work lazily, so that --help is quick."""
