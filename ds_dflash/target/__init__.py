"""The frozen target model. ``model.Target`` is the way in. Nothing here knows of ranks."""
