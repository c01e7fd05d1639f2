"""The frozen target model. Nothing here knows of ranks."""
