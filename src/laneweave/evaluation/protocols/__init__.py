"""The ground truth and matching rules behind the published tables of MapTRv2 and StreamMapNet."""
