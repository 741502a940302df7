"""What is known of a model before it sees data: whose code it runs, and what made-up tokens show."""
