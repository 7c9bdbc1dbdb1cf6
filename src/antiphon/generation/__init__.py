"""From a request to its tokens and text: the loop, chat formats, output parsers and structured output."""
