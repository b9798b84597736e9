"""What the plug-ins for frameworks share. Like the plug-ins, it uses only the public API."""
