"""Each backend starts an isolated guest and hands over one byte stream."""
