"""The rest of torch: its datapipes, operators, device time and RPC."""
