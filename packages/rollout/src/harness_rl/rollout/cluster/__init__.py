"""Episodes on the nodes of a Ray cluster. Ray itself is imported only when one is used."""
