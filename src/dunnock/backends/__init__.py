"""Back ends run plans. They know no architecture and no sequence."""
