"""The sources of evidence: the one folder that the other families may import."""
