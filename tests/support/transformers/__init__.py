"""Small models of every architecture, and the operators' references to run them on."""
