#include "control/rank_status.h"

#include <unistd.h>

namespace plait {

RankStatus own_identity() {
  RankStatus status;
  char host[256] = {};
  gethostname(host, sizeof host - 1);
  status.host = host;
  status.pid = getpid();
  return status;
}

}  // namespace plait
