// The console, used as an operator and an on-call engineer would. The lists come last, since they leave many topics.

require("./pages/starting.js");
require("./pages/events.js");
require("./pages/letters.js");
require("./pages/traces.js");
require("./pages/features.js");
require("./pages/lists.js");
