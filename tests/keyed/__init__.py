"""An app with a table for each kind of primary key."""
