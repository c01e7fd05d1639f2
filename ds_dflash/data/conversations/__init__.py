"""From records to conversations, whatever the layout."""
