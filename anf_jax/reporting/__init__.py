"""Tables, figures and the HTML page. Nothing here computes with a network."""
