"""Gets signed packs and weights onto a machine, and checks them there. Knows no engine."""
