"""One page that works offline: no script, and pictures in SVG."""
