// The console, used as an operator and an on-call engineer would. The outages come last, since they end the cluster.

require("./pages/starting.js");
require("./pages/lists.js");
require("./pages/events.js");
require("./pages/letters.js");
require("./pages/traces.js");
require("./pages/features.js");
require("./pages/outages.js");
