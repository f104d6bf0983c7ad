"""The passes over the data: generic block loops, and their sparse and GPU versions."""
