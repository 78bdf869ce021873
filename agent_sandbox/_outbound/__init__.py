"""How the host reaches the network: its proxy, its certificates, and a client that uses both."""
