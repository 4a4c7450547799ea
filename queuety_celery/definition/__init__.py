"""What a workflow is: its steps, handlers, options and completion rules. Nothing here touches a database."""
